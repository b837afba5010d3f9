/* What NVRTC and the generated source give a kernel, declared so that clang-tidy can read one without CUDA's headers.
 */
#pragma once
#pragma clang system_header

#define __CUDACC__ 1
#define __device__ __attribute__((host, device)) /* so that constants can be computed with these functions */
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct uint2 {
    unsigned x, y;
};
struct uint4 {
    unsigned x, y, z, w;
};
struct float2 {
    float x, y;
};
struct float4 {
    float x, y, z, w;
};
struct double2 {
    double x, y;
};
extern const __attribute__((device)) uint4 threadIdx, blockIdx, blockDim, gridDim;

__device__ uint2 make_uint2(unsigned, unsigned);
__device__ uint4 make_uint4(unsigned, unsigned, unsigned, unsigned);
__device__ float2 make_float2(float, float);
__device__ float4 make_float4(float, float, float, float);
__device__ double2 make_double2(double, double);
__device__ double __hiloint2double(int, int);
__device__ double __dmul_rn(double, double), __dadd_rn(double, double);
__device__ int __float2int_rn(float), __double2int_rn(double);
__device__ float fmaf(float, float, float), fmaxf(float, float), fabsf(float), __uint_as_float(unsigned);
__device__ unsigned __vmaxu2(unsigned, unsigned), __byte_perm(unsigned, unsigned, unsigned), __float_as_uint(float),
    __ballot_sync(unsigned, int), min(unsigned, unsigned);
__device__ unsigned atomicOr(unsigned *, unsigned), atomicMax(unsigned *, unsigned), atomicAdd(unsigned *, unsigned);
__device__ unsigned atomicInc(unsigned *, unsigned);
__device__ unsigned long long atomicExch(unsigned long long *, unsigned long long);
__device__ unsigned __match_any_sync(unsigned, int), __reduce_max_sync(unsigned, unsigned);
__device__ unsigned __reduce_or_sync(unsigned, unsigned), __dp4a(unsigned, unsigned, unsigned);
__device__ int __any_sync(unsigned, int), __ffs(int), __clz(int), __reduce_min_sync(unsigned, int);
__device__ int __popc(unsigned), __reduce_add_sync(unsigned, int), atomicAdd(int *, int);
__device__ unsigned max(unsigned, unsigned);
__device__ unsigned __float2uint_rz(float);
__device__ unsigned long long __umul64hi(unsigned long long, unsigned long long);
__device__ unsigned long __cvta_generic_to_shared(const void *);
__device__ void __syncwarp(), __threadfence(), __nanosleep(unsigned);
__device__ bool isnan(float);
__device__ float erff(float), expf(float), tanhf(float), __expf(float), __saturatef(float), __fdividef(float, float);
__device__ float __fmul_rn(float, float), __fadd_rn(float, float), fma(float, float, float);
__device__ double fma(double, double, double), fmin(double, double), fmax(double, double);
__device__ float exp(float), erfc(float), fabs(float);
__device__ double erf(double), exp(double), tanh(double), rint(double);
template <typename T> __device__ T __shfl_up_sync(unsigned, T, unsigned);
template <typename T> __device__ T __shfl_sync(unsigned, T, int, int = 32);
template <typename T> __device__ T __shfl_xor_sync(unsigned, T, int);
template <typename T> __device__ T __shfl_down_sync(unsigned, T, unsigned);
__device__ unsigned __funnelshift_r(unsigned, unsigned, unsigned), __funnelshift_lc(unsigned, unsigned, unsigned);
