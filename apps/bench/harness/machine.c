#include "harness/machine.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <tillite/crc.h>
#include <unistd.h>

#define BATCHES 16
#define BOUNCES 128

int machine_choose_cpus(int cpus[2])
{
	cpu_set_t allowed;
	unsigned found = 0;

	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (int cpu = 0; cpu < CPU_SETSIZE && found < 2; cpu++)
		if (CPU_ISSET(cpu, &allowed))
			cpus[found++] = cpu;
	return found == 2 ? 0 : til_fail(-EINVAL, "the benchmark needs two CPUs, and this process may use only one");
}

int machine_confine(int first, int second)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(first, &set);
	CPU_SET(second, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		return til_fail(-errno, "cannot run on CPU %d: %s", first, strerror(errno));
	return 0;
}

struct ping_pong {
	_Alignas(128) atomic_uint sequence;
	_Alignas(128) int echo_cpu;
};

static void await_sequence(struct ping_pong *ping_pong, unsigned count)
{
	while (atomic_load_explicit(&ping_pong->sequence, memory_order_acquire) != count)
		;
}

static void *echo(void *context)
{
	struct ping_pong *ping_pong = context;

	machine_confine(ping_pong->echo_cpu, ping_pong->echo_cpu);
	for (unsigned count = 1; count < 2 * BATCHES * BOUNCES; count += 2) {
		await_sequence(ping_pong, count);
		atomic_store_explicit(&ping_pong->sequence, count + 1, memory_order_release);
	}
	return NULL;
}

double machine_ping_pong_ns(const int cpus[2])
{
	struct ping_pong ping_pong = {.echo_cpu = cpus[1]};
	double fastest = INFINITY;
	unsigned count = 0;
	pthread_t thread;

	machine_confine(cpus[1], cpus[1]);
	if (pthread_create(&thread, NULL, echo, &ping_pong))
		return INFINITY;
	machine_confine(cpus[0], cpus[0]);
	for (unsigned batch = 0; batch < BATCHES; batch++) {
		uint64_t began = til_clock_ns();

		for (unsigned i = 0; i < BOUNCES; i++, count += 2) {
			atomic_store_explicit(&ping_pong.sequence, count + 1, memory_order_release);
			await_sequence(&ping_pong, count + 2);
		}
		fastest = fmin(fastest, (double)(til_clock_ns() - began) / BOUNCES);
	}
	pthread_join(thread, NULL);
	machine_confine(cpus[0], cpus[1]);
	return fastest;
}

bool machine_is_amd(void)
{
#ifdef __x86_64__
	return __builtin_cpu_is("amd");
#else
	return false;
#endif
}

double machine_cycles_per_ns(void)
{
	static double rate;

	if (rate)
		return rate;
#ifdef __x86_64__
	uint64_t began = til_clock_ns(), ticks = __builtin_ia32_rdtsc();

	usleep(20000);
	rate = (double)(__builtin_ia32_rdtsc() - ticks) / (til_clock_ns() - began);
#else
	FILE *file = fopen("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq", "r");
	double kilohertz;

	rate = file && fscanf(file, "%lf", &kilohertz) == 1 ? kilohertz / 1e6 : NAN;
	if (file)
		fclose(file);
#endif
	return rate;
}

const char *machine_description(void)
{
	static char text[512];
	char line[4096], model[128] = "unknown CPU";
	FILE *file = fopen("/proc/cpuinfo", "r");
	bool is_virtual = false;
	struct utsname kernel;

	while (file && fgets(line, sizeof(line), file)) {
		sscanf(line, "model name : %127[^\n]", model);
		is_virtual |= strstr(line, " hypervisor") != NULL;
	}
	if (file)
		fclose(file);
	uname(&kernel);
	kernel.release[strcspn(kernel.release, "-")] = '\0';
	snprintf(text, sizeof(text), "two %scores of %s at a nominal %.1f GHz, %s CRC, Linux %s, tillite %s",
	         is_virtual ? "virtual " : "", model, machine_cycles_per_ns(), til_crc_kernel_name(), kernel.release,
	         til_version());
	return text;
}
