/* A launch, as the launcher hands it to a SYCL shim. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef SOURCE_DIGEST
/* Tells a binary of these sources from one that an earlier version has left. */
__attribute__((used)) static const char source_digest[] = SOURCE_DIGEST;
#endif

/* The first letter of a type in xpu_core.Param. Any other letter sends the value to Python to be packed. */
enum {
    KIND_POINTER = 'p',
    KIND_SIGNED = 'i',
    KIND_UNSIGNED = 'u',
    KIND_FLOAT = 'f',
    KIND_NULL = 'n',
    KIND_LOCAL = 'l',
};

typedef struct {
    uint32_t kind;
    uint32_t size_bytes;
    uint32_t bits; /* of an integer's type, which may be narrower than the parameter */
} Param;

typedef struct {
    uint32_t grid[3];
    uint32_t group_size;
    size_t count;
    const Param *params;
    const uint64_t *values; /* little-endian, one for each parameter */
} Launch;

#define ERROR_BYTES 512

/* Returns 0, or 1 with a message in `error`. */
typedef int (*SubmitFunction)(void *queue, void *kernel, const Launch *launch, char *error);
