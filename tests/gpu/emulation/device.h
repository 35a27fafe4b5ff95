// What generated kernels use of CUDA, for g++. It includes nothing, so that compiling is quick.
struct Index { unsigned x; };
struct Emulator {
  Index block, thread;
  unsigned long long (*shuffle)(unsigned mask, unsigned long long value, unsigned distance);
  const char* fault;
};

#ifndef SCHEDULER
static Emulator* emulator;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define blockIdx (emulator->block)
#define threadIdx (emulator->thread)

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "CUDA shuffles 32 or 64 bits");
  unsigned long long word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  word = emulator->shuffle(mask, word, distance);
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}

// Called under -fsanitize=alignment. A CPU forgives what stops a GPU.
extern "C" __attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator->fault = "misaligned address";
}

#define MATHS(name, ...) extern "C" { double name(__VA_ARGS__(double)); float name##f(__VA_ARGS__(float)); }
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
MATHS(sqrt, ONE) MATHS(cbrt, ONE) MATHS(floor, ONE) MATHS(ceil, ONE) MATHS(trunc, ONE) MATHS(rint, ONE)
MATHS(exp2, ONE) MATHS(expm1, ONE) MATHS(log10, ONE) MATHS(fabs, ONE)
MATHS(sin, ONE) MATHS(cos, ONE) MATHS(tan, ONE) MATHS(sinh, ONE) MATHS(cosh, ONE) MATHS(tanh, ONE)
MATHS(asin, ONE) MATHS(acos, ONE) MATHS(atan, ONE) MATHS(asinh, ONE) MATHS(acosh, ONE) MATHS(atanh, ONE)
MATHS(nextafter, TWO)
MATHS(copysign, TWO) MATHS(hypot, TWO) MATHS(fmod, TWO) MATHS(pow, TWO) MATHS(atan2, TWO) MATHS(fma, THREE)

// Beside each kernel: the size of its argument, and a way to call it without knowing its type.
#define ENTRY(kernel) \
  extern "C" const int kernel##_bytes = sizeof(kernel##_words); \
  extern "C" void kernel##_entry(Emulator* state, const void* words) { \
    emulator = state; \
    kernel(*(const kernel##_words*)words); \
  }
#endif
