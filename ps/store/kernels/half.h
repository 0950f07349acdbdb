/* The kernels of one 16-bit float, which TYPED() names. Offsets count the bytes of the float32 side. */

KERNEL void TYPED(widen)(void *wide, const void *from, size_t count)
{
	EACH_VECTOR(at, size, count * sizeof(float),
	            store((char *)wide + at, (vu32)TYPED(load)((const char *)from + at / 2, size / 2), size));
}

KERNEL void TYPED(narrow)(void *to, const void *wide, size_t count)
{
	EACH_VECTOR(at, size, count * sizeof(float),
	            TYPED(store)((char *)to + at / 2, (vf32)load((const char *)wide + at, size), size / 2));
}

KERNEL void TYPED(reduce)(void *wide, const void *from, size_t count, enum til_ps_reduction reduction)
{
	EACH_VECTOR(at, size, count * sizeof(float),
	            combine_float32((char *)wide + at, TYPED(load)((const char *)from + at / 2, size / 2), size,
	                            reduction));
}

static const struct ps_typed_kernels TYPED(kernels) = {
        .widen = TYPED(widen),
        .narrow = TYPED(narrow),
        .reduce = TYPED(reduce),
};

#undef TYPED
