/* Raw CPU and operating-system feature queries. On other architectures they report no features. */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(_M_X64) && !defined(__GNUC__)
#include <intrin.h>
static void read_cpuid(int leaf, int subleaf, uint32_t *registers) { __cpuidex((int *)registers, leaf, subleaf); }
static uint64_t read_xcr0(void) { return _xgetbv(0); }
#elif defined(__x86_64__)
#include <cpuid.h>
static void read_cpuid(int leaf, int subleaf, uint32_t *registers) { __cpuid_count(leaf, subleaf, registers[0], registers[1], registers[2], registers[3]); }
static uint64_t read_xcr0(void) { uint32_t low, high; __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0)); return low; }
#else
#define read_cpuid(leaf, subleaf, registers) memset(registers, 0, 16)
#define read_xcr0() 0
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
/* ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which headers older than Linux 5.16 lack. */
#define request_amx_permission() (syscall(SYS_arch_prctl, 0x1023L, 18L) == 0)
#else
#define request_amx_permission() 0
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
/* HWCAP_ASIMDDP, and HWCAP_ATOMICS, which -march=armv8.2-a also lets the compiler use. */
#define has_dotprod() (getauxval(AT_HWCAP) >> 20 & getauxval(AT_HWCAP) >> 8 & 1)
#elif defined(__aarch64__) && defined(__APPLE__)
#define has_dotprod() 1 /* every Apple silicon Mac */
#elif defined(_WIN32) && (defined(_M_ARM64) || defined(__aarch64__))
#include <windows.h>
#define has_dotprod() IsProcessorFeaturePresent(43) /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */
#else
#define has_dotprod() 0
#endif
