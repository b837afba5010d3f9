/* What the C tests share: a check that ends the program, and seeded random numbers. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition, ...)                                                                                          \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "%s:%d: %s fails: ", __FILE__, __LINE__, #condition);                                      \
            fprintf(stderr, __VA_ARGS__);                                                                              \
            fputc('\n', stderr);                                                                                       \
            _Exit(1);                                                                                                  \
        }                                                                                                              \
    } while (0)

/* From 0 to limit - 1. */
static inline int random_below(int limit) {
    static uint64_t state = 20240229;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)((state >> 33) % (uint64_t)limit);
}

#define RANDOM_OF(...) ((const int[]){__VA_ARGS__})[random_below((int)(sizeof((int[]){__VA_ARGS__}) / sizeof(int)))]
