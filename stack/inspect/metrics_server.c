/* An inspector without an engine. It has metrics and no frames. */
#include "inspect/state.h"

#include <fcntl.h>

int til_metrics_server_open(const struct til_settings *settings, const char *name, til_metrics_source_fn *source,
                            void *context, struct til_metrics_server **server)
{
	struct inspector *inspector = NULL;
	struct til_settings *own;
	int status = til_settings_copy(settings, &own);

	*server = NULL;
	if (status)
		return status;
	til_settings_set(own, "pcap", NULL);
	status = inspector_open(&(struct inspector_options){own, name}, &inspector);
	til_settings_free(own);
	if (!status && (status = inspector_add_source(inspector, source, context)))
		inspector_close(inspector);
	else
		*server = (struct til_metrics_server *)inspector;
	return status;
}

int til_metrics_server_close(struct til_metrics_server *server)
{
	struct inspector *inspector = (struct inspector *)server;
	int socket = inspector && inspector->http_fd >= 0 ? fcntl(inspector->http_fd, F_DUPFD_CLOEXEC, 1) : 0;

	inspector_close(inspector);
	return socket < 0 ? 0 : socket;
}
