#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

const struct ps_kernels *ps_kernels = &ps_kernels_portable;

const struct ps_kernels *ps_kernels_supported(unsigned index)
{
	const struct ps_kernels *sets[3];
	unsigned count = 0;

#ifdef __x86_64__
	unsigned eax, ebx, ecx, edx;

	__builtin_cpu_init();
	if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
	    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("bmi2"))
		sets[count++] = &ps_kernels_avx512;
	if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C)
		sets[count++] = &ps_kernels_avx2;
#endif
	sets[count++] = &ps_kernels_portable;
	return index < count ? sets[index] : NULL;
}

__attribute__((constructor)) static void choose_kernels(void)
{
	ps_kernels = ps_kernels_supported(0);
}
