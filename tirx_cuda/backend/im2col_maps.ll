; cuTensorMapEncodeIm2col, for host code. See im2col_maps.py.
; The driver is looked up at the first call, so that the code links and loads where there is none.

declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)

@im2col_library = private constant [13 x i8] c"libcuda.so.1\00"
@im2col_name = private constant [24 x i8] c"cuTensorMapEncodeIm2col\00"
@im2col_function = private global ptr null

; The driver's status. `wide` has the extents and then the strides, and `narrow` the two corners and then the steps.
define i32 @tirx_cuda_encode_im2col(ptr %map, i32 %dtype, i32 %rank, ptr %address, ptr %wide, ptr %narrow,
                                    i32 %channels, i32 %pixels, i32 %swizzle) {
start:
  %known = load atomic ptr, ptr @im2col_function monotonic, align 8
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %look, label %encode
look:
  %driver = call ptr @dlopen(ptr @im2col_library, i32 1)  ; RTLD_LAZY
  %found = call ptr @dlsym(ptr %driver, ptr @im2col_name)
  store atomic ptr %found, ptr @im2col_function monotonic, align 8
  br label %encode
encode:
  %function = phi ptr [%known, %start], [%found, %look]
  %axes = sub i32 %rank, 2
  %strides = getelementptr i64, ptr %wide, i32 %rank
  %upper = getelementptr i32, ptr %narrow, i32 %axes
  %steps = getelementptr i32, ptr %upper, i32 %axes
  ; No interleave, an L2 promotion of 128 bytes, and zeros outside the tensor.
  %status = call i32 %function(ptr %map, i32 %dtype, i32 %rank, ptr %address, ptr %wide, ptr %strides, ptr %narrow,
                               ptr %upper, i32 %channels, i32 %pixels, ptr %steps, i32 0, i32 %swizzle, i32 2, i32 0)
  ret i32 %status
}
