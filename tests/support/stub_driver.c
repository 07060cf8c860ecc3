/* The part of libcuda and libcudart that TVM calls, with host memory for device memory. See stub_driver.py.
 * It is preloaded, so its runtime functions take the place of the real libcudart's, which is still loaded. */
#include <cuda.h>
#include <driver_types.h>
#include <elf.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int stub_gpus = 1, stub_sms = 4, stub_capabilities[8] = {90, 90, 90, 90, 90, 90, 90, 90};
char stub_name[64] = "NVIDIA H100";
/* Every call of interest is told as a name and a list of words. What it returns is the call's status. */
int (*stub_listener)(const char *name, const uint64_t *words, int count);

#define TELL(name, ...)                                               \
  ({                                                                  \
    uint64_t words[] = {__VA_ARGS__};                                 \
    stub_listener ? stub_listener(name, words, sizeof words / 8) : 0; \
  })
#define WORD(pointer) ((uint64_t)(pointer))

typedef struct { const void *image; size_t size; int device; } Module;
typedef struct { Module *module; char *name; int shared_limit; } Function;

static __thread int context; /* the current device plus 1; a new thread has none */

static int device(void) { return context ? context - 1 : 0; }

CUresult cuCtxGetCurrent(CUcontext *out) { *out = (CUcontext)(intptr_t)context; return 0; }
CUresult cuCtxSetCurrent(CUcontext given) { context = (intptr_t)given; return 0; }
CUresult cuDeviceGetName(char *name, int length, CUdevice index) { strncpy(name, stub_name, length); return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_NO_BINARY_FOR_GPU ? "CUDA_ERROR_NO_BINARY_FOR_GPU" : "CUDA_ERROR_OF_THE_STUB";
  return 0;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
  const Elf64_Ehdr *elf = image;
  if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  int built = elf->e_flags >> 8 & 0xff, chip = stub_capabilities[device()];
  if (built / 10 != chip / 10 || built > chip) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  size_t sections = elf->e_shoff + elf->e_shnum * elf->e_shentsize;
  size_t segments = elf->e_phoff + elf->e_phnum * elf->e_phentsize;
  Module *module = malloc(sizeof *module);
  *module = (Module){image, sections > segments ? sections : segments, device()};
  *out = (CUmodule)module;
  return TELL("load", device());
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  Function *function = malloc(sizeof *function);
  *function = (Function){(Module *)module, strdup(name), 48 << 10};
  *out = (CUfunction)function;
  return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) ((Function *)function)->shared_limit = value;
  return 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank, void *address,
                                const cuuint64_t *dims, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  if (WORD(map) % 64) return CUDA_ERROR_INVALID_VALUE;
  return TELL("encode", WORD(map), dtype, rank, WORD(address), WORD(dims), WORD(strides), WORD(box), WORD(steps),
              interleave, swizzle, fill);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **extra) {
  Function *function = (Function *)handle;
  uint64_t x = 1, y = 1, z = 1, dependent = 0;
  for (CUlaunchAttribute *each = config->attrs; each < config->attrs + config->numAttrs; each++) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      x = each->value.clusterDim.x, y = each->value.clusterDim.y, z = each->value.clusterDim.z;
    if (each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      dependent = each->value.programmaticStreamSerializationAllowed;
  }
  if (function->module->device + 1 != context) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->sharedMemBytes > function->shared_limit) return CUDA_ERROR_INVALID_VALUE;
  return TELL("launch", WORD(function->module->image), function->module->size, WORD(function->name), WORD(parameters),
              config->sharedMemBytes, dependent, WORD(config->hStream), device(), config->gridDimX, config->gridDimY,
              config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ, x, y, z);
}

cudaError_t cudaGetDeviceCount(int *count) { *count = stub_gpus; return stub_gpus ? 0 : cudaErrorNoDevice; }
cudaError_t cudaGetDevice(int *index) { *index = device(); return 0; }
cudaError_t cudaGetLastError(void) { return 0; }
cudaError_t cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = 1ul << 36; return 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return TELL("wait", WORD(stream)); }

cudaError_t cudaSetDevice(int index) {
  if (index >= stub_gpus) return cudaErrorInvalidDevice;
  context = index + 1;
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = stub_capabilities[index] / 10; return 0;
    case cudaDevAttrComputeCapabilityMinor: *value = stub_capabilities[index] % 10; return 0;
    case cudaDevAttrMultiProcessorCount: *value = stub_sms; return 0;
    default: return cudaErrorInvalidValue;
  }
}

cudaError_t cudaMalloc(void **out, size_t size) {
  *out = size ? aligned_alloc(256, (size + 255) / 256 * 256) : NULL;
  return TELL("allocate", WORD(*out), size);
}

cudaError_t cudaFree(void *address) {
  int status = TELL("free", WORD(address));
  free(address);
  return status;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  memcpy(to, from, size);
  return TELL("copy", size);
}
