; The driver's stream-ordered allocator, for host code. See stream_memory.py.
; The driver is looked up at the first call, so that the code links and loads where there is none.

declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare ptr @TVMFFIEnvGetStream(i32, i32)

@library = private constant [13 x i8] c"libcuda.so.1\00"
@device_name = private constant [15 x i8] c"cuCtxGetDevice\00"
@allocate_name = private constant [16 x i8] c"cuMemAllocAsync\00"
@free_name = private constant [15 x i8] c"cuMemFreeAsync\00"
@mode_name = private constant [34 x i8] c"cuThreadExchangeStreamCaptureMode\00"
@pool_name = private constant [19 x i8] c"cuDeviceGetMemPool\00"
@get_name = private constant [22 x i8] c"cuMemPoolGetAttribute\00"
@set_name = private constant [22 x i8] c"cuMemPoolSetAttribute\00"

@device_function = private global ptr null
@allocate_function = private global ptr null
@free_function = private global ptr null
@prepared_devices = private global i64 0  ; a bit for each

define ptr @tirx_cuda_look_up(ptr %name) {
  %driver = call ptr @dlopen(ptr @library, i32 1)  ; RTLD_LAZY
  %function = call ptr @dlsym(ptr %driver, ptr %name)
  ret ptr %function
}

define ptr @tirx_cuda_remembered(ptr %slot, ptr %name) {
  %known = load atomic ptr, ptr %slot monotonic, align 8
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %look, label %done
look:
  %found = call ptr @tirx_cuda_look_up(ptr %name)
  store atomic ptr %found, ptr %slot monotonic, align 8
  ret ptr %found
done:
  ret ptr %known
}

define i32 @tirx_cuda_current_device() {
  %slot = alloca i32
  store i32 0, ptr %slot
  %get = call ptr @tirx_cuda_remembered(ptr @device_function, ptr @device_name)
  call i32 %get(ptr %slot)
  %device = load i32, ptr %slot
  ret i32 %device
}

; By default a pool gives all its memory back at each synchronisation, and the next call would wait to map it again.
define void @tirx_cuda_prepare_pool(i32 %device, i64 %kept_bytes) {
  %mode = alloca i32
  %pool_slot = alloca ptr
  %threshold = alloca i64
  %index = and i32 %device, 63
  %shift = zext i32 %index to i64
  %bit = shl i64 1, %shift
  %before = atomicrmw or ptr @prepared_devices, i64 %bit monotonic
  %own = and i64 %before, %bit
  %is_first = icmp eq i64 %own, 0
  br i1 %is_first, label %prepare, label %done
prepare:
  %exchange = call ptr @tirx_cuda_look_up(ptr @mode_name)
  %get_pool = call ptr @tirx_cuda_look_up(ptr @pool_name)
  %get = call ptr @tirx_cuda_look_up(ptr @get_name)
  %set = call ptr @tirx_cuda_look_up(ptr @set_name)
  store i32 2, ptr %mode  ; CU_STREAM_CAPTURE_MODE_RELAXED, since a graph may be being captured
  store ptr null, ptr %pool_slot
  store i64 0, ptr %threshold
  call i32 %exchange(ptr %mode)
  call i32 %get_pool(ptr %pool_slot, i32 %device)
  %pool = load ptr, ptr %pool_slot
  call i32 %get(ptr %pool, i32 4, ptr %threshold)  ; CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
  %old = load i64, ptr %threshold
  %is_lower = icmp ult i64 %old, %kept_bytes
  %new = select i1 %is_lower, i64 %kept_bytes, i64 %old
  store i64 %new, ptr %threshold
  call i32 %set(ptr %pool, i32 4, ptr %threshold)
  call i32 %exchange(ptr %mode)
  br label %done
done:
  ret void
}

; Null if the driver refuses.
define ptr @tirx_cuda_allocate(i64 %bytes, i64 %kept_bytes) {
  %slot = alloca ptr
  %device = call i32 @tirx_cuda_current_device()
  call void @tirx_cuda_prepare_pool(i32 %device, i64 %kept_bytes)
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)  ; kDLCUDA
  %allocate = call ptr @tirx_cuda_remembered(ptr @allocate_function, ptr @allocate_name)
  %status = call i32 %allocate(ptr %slot, i64 %bytes, ptr %stream)
  %address = load ptr, ptr %slot
  %has_failed = icmp ne i32 %status, 0
  %result = select i1 %has_failed, ptr null, ptr %address
  ret ptr %result
}

define i32 @tirx_cuda_free(ptr %address) {
  %device = call i32 @tirx_cuda_current_device()
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  %free = call ptr @tirx_cuda_remembered(ptr @free_function, ptr @free_name)
  %status = call i32 %free(ptr %address, ptr %stream)
  ret i32 %status
}
