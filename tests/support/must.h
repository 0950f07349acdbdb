/* For the programs that tests start. */
#ifndef TESTS_SUPPORT_MUST_H
#define TESTS_SUPPORT_MUST_H

#include <stdio.h>
#include <stdlib.h>
#include <tillite/base.h>

/* End the program with the library's message if @status is an error. */
static inline void must(int status)
{
	if (status >= 0)
		return;
	fprintf(stderr, "%s\n", til_last_error());
	exit(EXIT_FAILURE);
}

#endif
