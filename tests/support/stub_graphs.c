/* The stub driver, with the streams, graphs and events that the tuner reaches through cuda-bindings. */
#include "stub_driver.c"

#undef cuGetProcAddress

double stub_clock; /* in milliseconds */
static uint64_t last_handle = 16;

#define IN_CONTEXT(call) (context ? (call) : CUDA_ERROR_INVALID_CONTEXT)
#define NEW_HANDLE(out) (*(out) = ++last_handle)

static int version(int *out) { *out = 13020; return 0; }
static int synchronize(void) { return IN_CONTEXT(TELL("wait", 0)); }
static int create_stream(uint64_t *out, unsigned flags) { return IN_CONTEXT((NEW_HANDLE(out), 0)); }
static int begin(uint64_t stream, int mode) { return IN_CONTEXT(TELL("begin_capture", stream)); }
static int end(uint64_t stream, uint64_t *out) { return TELL("end_capture", stream, NEW_HANDLE(out)); }
static int instantiate(uint64_t *out, uint64_t graph, uint64_t flags) { return TELL("instantiate", graph, NEW_HANDLE(out)); }
static int destroy(uint64_t graph) { return TELL("destroy", graph); }
static int replay(uint64_t graph, uint64_t stream) { return TELL("replay", graph, stream); }
static int create_event(double **out, unsigned flags) { return IN_CONTEXT((*out = calloc(1, sizeof(double)), 0)); }
static int record(double *event, uint64_t stream) { *event = stub_clock; return stream ? CUDA_ERROR_INVALID_VALUE : 0; }
static int elapsed(float *out, double *start, double *stop) { *out = *stop - *start; return 0; }

CUresult cuGetProcAddress_v2(const char *name, void **out, int since, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
  struct { const char *name; void *function; } table[] = {
      {"cuDriverGetVersion", version},   {"cuCtxSynchronize", synchronize},
      {"cuStreamCreate", create_stream}, {"cuStreamBeginCapture", begin},
      {"cuStreamEndCapture", end},       {"cuGraphInstantiateWithFlags", instantiate},
      {"cuGraphDestroy", destroy},       {"cuGraphExecDestroy", destroy},
      {"cuGraphLaunch", replay},         {"cuEventCreate", create_event},
      {"cuEventRecord", record},         {"cuEventSynchronize", synchronize},
      {"cuEventElapsedTime", elapsed},
  };
  *out = NULL;
  for (size_t i = 0; i < sizeof table / sizeof *table; i++)
    if (!strcmp(name, table[i].name)) *out = table[i].function;
  return 0;
}
