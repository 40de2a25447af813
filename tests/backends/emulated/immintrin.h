// Stands in for the compiler's header, so that code for any x86 instruction set runs on any CPU.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

typedef unsigned EmulatedWords __attribute__((vector_size(64)));
typedef unsigned char EmulatedBytes __attribute__((vector_size(16)));

// SIMDe lacks these.
#define _mm512_cvtepi8_epi32(bytes) _mm512_cvtepi16_epi32(_mm256_cvtepi8_epi16(bytes))
#define _mm512_cvtepu8_epi32(bytes) _mm512_cvtepu16_epi32(_mm256_cvtepu8_epi16(bytes))
#define _mm512_cvtepi32_epi8(words) simde__m128i(__builtin_convertvector(EmulatedWords(words), EmulatedBytes))
