#include <tillite/base.h>

const char *til_version(void)
{
	return TILLITE_VERSION;
}
