#include "scenarios.h"

#include <unistd.h>

void give_up(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: %s does not hold; the last error: %s\n", file, line, condition, til_last_error());
	_exit(1);
}

struct til_ps *join(unsigned roles)
{
	struct til_ps_options options = {.size = sizeof(options), .roles = roles};
	struct til_ps *ps;

	OK(til_ps_open(&options, &ps));
	return ps;
}

struct til_ps_table *open_table(struct til_ps *ps, const char *name, struct til_ps_table_options options)
{
	struct til_ps_table *table;

	options.size = sizeof(options);
	options.name = name;
	OK(til_ps_table_open(ps, &options, &table));
	return table;
}

void *zeros(size_t count, size_t size)
{
	void *memory = calloc(count, size);

	EXPECT(memory);
	return memory;
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
	        {"exact-sums", exact_sums},
	        {"threads", threads},
	        {"callbacks", callbacks},
	        {"overlap", overlap},
	        {"beyond-4-gib", beyond_4_gib},
	        {"bad-arguments", bad_arguments},
	        {"uneven-steps", uneven_steps},
	        {"early-finisher", early_finisher},
	        {"row-life", row_life},
	        {"dropped-tables", dropped_tables},
	        {"collectives", collectives},
	        {"handlers", handlers},
	        {"forked-child", forked_child},
	        {"reopen", reopen},
	        {"deadline", deadline},
	        {"interruption", interruption},
	        {"key-counts", key_counts},
	        {"close-from-callbacks", close_from_callbacks},
	        {"late-for-a-request", late_for_a_request},
	        {"late-for-a-barrier", late_for_a_barrier},
	        {"late-for-a-condition", late_for_a_condition},
	};

	for (size_t i = 0; argc == 2 && i < sizeof(scenarios) / sizeof(scenarios[0]); i++) {
		if (!strcmp(argv[1], scenarios[i].name)) {
			scenarios[i].run();
			puts("scenario passed");
			return 0;
		}
	}
	fputs("usage: scenarios NAME\n", stderr);
	return 2;
}
