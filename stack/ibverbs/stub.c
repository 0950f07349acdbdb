/* The source of a library that is only linked against, for its soname: see meson.build. */
typedef int nothing;
