#include <errno.h>
#include <signal.h>
#include <string.h>
#include <tillite/base.h>

int til_thread_start(pthread_t *thread, const char *name, void *(*run)(void *context), void *context)
{
	sigset_t all, callers;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &callers);

	int error = pthread_create(thread, NULL, run, context);

	pthread_sigmask(SIG_SETMASK, &callers, NULL);
	if (error)
		return til_blame_address_space(
		        til_fail(-ENOMEM, "cannot start thread %s: %s; check ulimit -u", name, strerror(error)), 0);
	pthread_setname_np(*thread, name);
	return 0;
}
