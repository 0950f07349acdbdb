#include "settings/table.h"

#include <string.h>

enum {
	TEXT_COLUMN = 30,
	LINE_WIDTH = 100
};

static void print_wrapped(FILE *out, const char *text, int column)
{
	if (column + 2 > TEXT_COLUMN) {
		fputc('\n', out);
		column = 0;
	}
	for (; *text; column = 0) {
		int length = (int)strlen(text);

		if (length > LINE_WIDTH - TEXT_COLUMN)
			for (length = LINE_WIDTH - TEXT_COLUMN; length > 1 && text[length] != ' ';)
				length--;
		fprintf(out, "%*s%.*s\n", TEXT_COLUMN - column, "", length, text);
		text += length + (text[length] == ' ');
	}
}

void til_settings_print_help(FILE *out)
{
	fputs("Settings. --udp-port is also the variable TILLITE_UDP_PORT and the INI key udp-port, and so on.\n", out);
	for (unsigned i = 0; i < settings_count; i++) {
		const struct setting *setting = &settings_table[i];
		char text[TIL_ERROR_MAX], range[64] = "";
		int column;

		if (!i || strcmp(setting->section, settings_table[i - 1].section) != 0)
			fprintf(out, "\n [%s]\n", setting->section);
		if (setting->kind == SETTING_SWITCH)
			column = fprintf(out, "  --[no-]%s", setting->name);
		else
			column = fprintf(out, "  --%s %s", setting->name, setting->argument);
		if (setting->least)
			snprintf(range, sizeof(range), " From %s to %s.", setting->least, setting->most);
		snprintf(text, sizeof(text), "%s%s%s%s", setting->help, range, *setting->initial ? " Default: " : "",
		         setting->initial);
		print_wrapped(out, text, column);
	}
}
