/* The OpenMP and operating-system calls that system.pxd declares, with fallbacks where they are unavailable. */
#pragma once

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#endif

#ifdef _MSC_VER
#include <intrin.h>
#define atomic_swap(value, desired) _InterlockedExchange(value, desired)
#define atomic_compare_swap(value, expected, desired) (_InterlockedCompareExchange(value, desired, expected) == (expected))
#define atomic_increment(value) _InterlockedIncrement(value)
#define atomic_read(value) _InterlockedOr(value, 0)
#else
#define atomic_swap(value, desired) __atomic_exchange_n(value, desired, __ATOMIC_ACQ_REL)
#define atomic_compare_swap(value, expected, desired) __sync_bool_compare_and_swap(value, expected, desired)
#define atomic_increment(value) __atomic_add_fetch(value, 1, __ATOMIC_ACQ_REL)
#define atomic_read(value) __atomic_load_n(value, __ATOMIC_ACQUIRE)
#endif

#if defined(_M_X64)
#define spin_pause() _mm_pause()
#elif defined(__x86_64__)
#define spin_pause() __builtin_ia32_pause()
#else
#define spin_pause() ((void)0)
#endif

#ifdef _WIN32
#define register_fork_handler(child_handler) ((void)0)
#define can_start_threads(count) 1
#else
#include <pthread.h>
#define register_fork_handler(child_handler) ((void)pthread_atfork(NULL, NULL, child_handler))
static pthread_mutex_t probe_mutex = PTHREAD_MUTEX_INITIALIZER;
static void *wait_for_probe(void *argument) {
    pthread_mutex_lock(&probe_mutex);
    pthread_mutex_unlock(&probe_mutex);
    return argument;
}
static int start_probes(int count) {
    pthread_t thread;
    if (count < 1 || pthread_create(&thread, NULL, wait_for_probe, NULL)) {
        pthread_mutex_unlock(&probe_mutex);
        return count < 1;
    }
    int all_started = start_probes(count - 1);
    pthread_join(thread, NULL);
    return all_started;
}
/* Tests whether `count` threads can exist simultaneously. Not reentrant. */
static inline int can_start_threads(int count) {
    pthread_mutex_init(&probe_mutex, NULL); /* a fork may have copied it locked */
    pthread_mutex_lock(&probe_mutex);
    return start_probes(count);
}
#endif

/* Lets AddressSanitizer detect an overrun from one arena allocation into the next. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define RED_ZONE 64
#define poison_memory(start, size) ((size_t)(start) >> 40 ? ASAN_POISON_MEMORY_REGION(start, size) : (void)0)
#else
#define RED_ZONE 0
#define poison_memory(start, size) ((void)0)
#endif

/* The default floating-point mode rounds to nearest and preserves subnormal numbers. */
#include <fenv.h>
#include <float.h>
static inline int is_float_mode_default(void) {
#if defined(__x86_64__) && defined(__GNUC__)
    /* MXCSR's flush-to-zero, rounding and denormals-are-zero bits. Computing a subnormal is slow on many x86 CPUs. */
    return (__builtin_ia32_stmxcsr() & 0xE040) == 0;
#else
    /* Volatile, to prevent constant folding. */
    volatile double one = 1, tiny = DBL_EPSILON / 8, min_normal = DBL_MIN, subnormal = min_normal / 2;
    return one + tiny == one - tiny && subnormal != 0;
#endif
}
#define set_default_float_mode() fesetenv(FE_DFL_ENV)
