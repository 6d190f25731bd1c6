/* Intel's Advanced Matrix Extensions. The build sets KNN_AMX. Without it, these operations are never reached. */
#pragma once
#include "vector.h"

#ifdef KNN_AMX
#define HAS_AMX 1
/* GCC declares no memory operand for tileloadd, and only the first 8 of ldtilecfg's 64 bytes. Without this barrier it
 * may drop or reorder the stores to their input. */
#define MEMORY_BARRIER(address) __asm__ volatile("" : : "r"(address) : "memory")
#define amx_load_config(config) do { MEMORY_BARRIER(config); _tile_loadconfig(config); MEMORY_BARRIER(config); } while (0)
#define amx_load(tmm, source, pitch) do { MEMORY_BARRIER(source); _tile_loadd(tmm, source, pitch); } while (0)
#define amx_store _tile_stored
#define amx_zero _tile_zero
#define amx_dot_add _tile_dpbsud
#define amx_release _tile_release
#else
#define HAS_AMX 0
#define amx_load_config(config) ((void)(config))
#define amx_load(tmm, source, pitch) ((void)(source))
#define amx_store(tmm, output, pitch) ((void)(output))
#define amx_zero(tmm) ((void)0)
#define amx_dot_add(sums, queries, rows) ((void)0)
#define amx_release() ((void)0)
#endif

enum { TMM_ROWS = 16, TMM_WORDS = 16, AMX_QUERIES = 2 * TMM_ROWS, MAX_TILE_QUERIES = HAS_AMX ? AMX_QUERIES : TILE_QUERIES };
