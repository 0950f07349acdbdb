#include "input.h"

#include <errno.h>
#include <string.h>

int input_open(struct input *input, const char *path)
{
	*input = (struct input){.path = path, .file = gzopen(path, "rbe")};
	if (!input->file)
		return til_fail(-errno, "cannot open %s: %s", path, strerror(errno));
	gzbuffer(input->file, 128 << 10);
	return 0;
}

void input_close(struct input *input)
{
	if (input->file)
		gzclose(input->file);
	input->file = NULL;
}

ssize_t input_read(struct input *input, void *to, size_t bytes)
{
	size_t got = gzfread(to, 1, bytes, input->file);
	int system_error = errno, error;

	gzerror(input->file, &error);
	if (error == Z_ERRNO)
		return til_fail(-EIO, "cannot read %s: %s", input->path, strerror(system_error));
	if (error == Z_BUF_ERROR)
		return til_fail(-EBADMSG, "%s is truncated: its gzip stream stops short; fetch it again", input->path);
	if (error != Z_OK)
		return til_fail(-EBADMSG, "%s is damaged: its gzip stream is invalid; fetch it again", input->path);
	return (ssize_t)got;
}

int input_rewind(struct input *input)
{
	if (gzrewind(input->file))
		return til_fail(-ESPIPE, "%s is read once per epoch, so it must be a file and not a pipe", input->path);
	return 0;
}

const char *input_foreign_kind(const void *start, size_t bytes)
{
	static const char *const kinds[][2] = {
	        {"BZh", "compressed with bzip2; unpack it with bunzip2"},
	        {"\3757zXZ", "compressed with xz; unpack it with unxz"},
	        {"(\265/\375", "compressed with zstd; unpack it with unzstd"},
	        {"PK\3\4", "a zip archive; unpack it with unzip"},
	        {"\37\213", "gzipped twice; unpack it once with gunzip"},
	        {"\377\376", "UTF-16 text; save it as UTF-8"},
	        {"\376\377", "UTF-16 text; save it as UTF-8"},
	        {"<", "a web page, perhaps from a failed download; fetch it again"},
	        {"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"},
	};

	for (size_t i = 0; i < sizeof(kinds) / sizeof(kinds[0]); i++)
		if (bytes >= strlen(kinds[i][0]) && !memcmp(start, kinds[i][0], strlen(kinds[i][0])))
			return kinds[i][1];
	return NULL;
}
