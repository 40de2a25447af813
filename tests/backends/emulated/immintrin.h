// Stands in for the compiler's header, so that code for any x86 instruction set runs on any CPU.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#define _mm512_cvtepi8_epi32(bytes) _mm512_cvtepi16_epi32(_mm256_cvtepi8_epi16(bytes))  // SIMDe lacks it
