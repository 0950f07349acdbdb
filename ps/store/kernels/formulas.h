/*
 * The optimizers, for the float type that typed.h is making. Each takes a vector of values @p, its gradient @g and
 * the step's scalars @k, updates the state in memory and returns the new values.
 */

INLINE VECTOR TYPED(momentum)(const ELEMENT *k, VECTOR p, VECTOR g, char *buffer, size_t bytes)
{
	VECTOR velocity = k[PS_FIRST_KEEP] * TYPED(load)(buffer, bytes) + k[PS_FIRST_GAIN] * g;

	TYPED(store)(buffer, velocity, bytes);
	return p - k[PS_RATE] * (k[PS_NESTEROV] != 0 ? g + k[PS_FIRST_KEEP] * velocity : velocity);
}

INLINE VECTOR TYPED(adagrad)(const ELEMENT *k, VECTOR p, VECTOR g, char *accumulator, size_t bytes)
{
	VECTOR sum = TYPED(load)(accumulator, bytes) + g * g;

	TYPED(store)(accumulator, sum, bytes);
	return p - k[PS_RATE] * g / (TYPED(root)(sum) + k[PS_EPSILON]);
}

INLINE VECTOR TYPED(adam)(const ELEMENT *k, VECTOR p, VECTOR g, char *first, char *second, size_t bytes)
{
	VECTOR m = k[PS_FIRST_KEEP] * TYPED(load)(first, bytes) + k[PS_FIRST_GAIN] * g;
	VECTOR v = k[PS_SECOND_KEEP] * TYPED(load)(second, bytes) + k[PS_SECOND_GAIN] * g * g;

	TYPED(store)(first, m, bytes);
	TYPED(store)(second, v, bytes);
	return p * k[PS_SHRINK] - k[PS_RATE] * m / (TYPED(root)(v) * k[PS_ROOT_SCALE] + k[PS_EPSILON]);
}

INLINE VECTOR TYPED(ftrl)(const ELEMENT *k, VECTOR p, VECTOR g, char *linear, char *accumulator, size_t bytes)
{
	VECTOR old_n = TYPED(load)(accumulator, bytes), n = old_n + g * g, root = TYPED(root)(n);
	VECTOR z = TYPED(load)(linear, bytes) + (g - (root - TYPED(root)(old_n)) * k[PS_RATE] * p);
	VECTOR excess = SELECT(z < 0, -k[PS_FTRL_L1] - z, k[PS_FTRL_L1] - z), zero = {0};

	TYPED(store)(linear, z, bytes);
	TYPED(store)(accumulator, n, bytes);
	return SELECT((z <= k[PS_FTRL_L1]) & (z >= -k[PS_FTRL_L1]), zero,
	              excess / ((k[PS_FTRL_BETA] + root) * k[PS_RATE] + k[PS_FTRL_L2]));
}

INLINE VECTOR TYPED(with_decay)(const ELEMENT *k, VECTOR p, VECTOR g)
{
	return g * k[PS_GRADIENT_SCALE] + k[PS_WEIGHT_DECAY] * p;
}

INLINE void TYPED(step)(enum ps_formula formula, const ELEMENT *k, char *values, size_t state_offset, VECTOR g,
                        size_t bytes)
{
	VECTOR p = TYPED(load)(values, bytes);

	if (formula > PS_FORMULA_ASSIGN)
		g = TYPED(with_decay)(k, p, g);
	else if (k[PS_DIVISOR] != 1)
		g /= k[PS_DIVISOR];

	if (formula == PS_FORMULA_ADD)
		p += g;
	else if (formula == PS_FORMULA_ASSIGN)
		p = g;
	else if (formula == PS_FORMULA_SGD)
		p -= k[PS_RATE] * g;
	else if (formula == PS_FORMULA_MOMENTUM)
		p = TYPED(momentum)(k, p, g, values + state_offset, bytes);
	else if (formula == PS_FORMULA_ADAGRAD)
		p = TYPED(adagrad)(k, p, g, values + state_offset, bytes);
	else if (formula == PS_FORMULA_ADAM)
		p = TYPED(adam)(k, p, g, values + state_offset, values + 2 * state_offset, bytes);
	else
		p = TYPED(ftrl)(k, p, g, values + state_offset, values + 2 * state_offset, bytes);
	TYPED(store)(values, p, bytes);
}

/* Sum 64 bytes of lanes by halves, an order that every vector width can follow. */
INLINE ELEMENT TYPED(total)(VECTOR *sums)
{
	ELEMENT lanes[VECTOR_BYTES / sizeof(ELEMENT)];

	for (size_t half = 64 / VECTOR_BYTES / 2; half; half /= 2)
		for (size_t i = 0; i < half; i++)
			sums[i] += sums[i + half];
	memcpy(lanes, sums, sizeof(lanes));
#pragma GCC unroll 4
	for (size_t half = VECTOR_BYTES / sizeof(ELEMENT) / 2; half; half /= 2)
		for (size_t i = 0; i < half; i++)
			lanes[i] += lanes[i + half];
	return lanes[0];
}

INLINE void TYPED(rowwise)(const ELEMENT *k, char *values, ELEMENT *accumulator, const char *gradient,
                           const char *addend, size_t bytes)
{
	VECTOR squares[64 / VECTOR_BYTES] = {{0}};
	size_t length = bytes / sizeof(ELEMENT);

	EACH_VECTOR(at, size, bytes, {
		VECTOR p = TYPED(load)(values + at, size);
		VECTOR g = TYPED(with_decay)(k, p, TYPED(gradient)(gradient, addend, at, size));

		squares[at % 64 / VECTOR_BYTES] += g * g;
	});
	*accumulator += TYPED(total)(squares) / (ELEMENT)length;

	VECTOR rate = k[PS_RATE] / (TYPED(root)((VECTOR){0} + *accumulator) + k[PS_EPSILON]);

	EACH_VECTOR(at, size, bytes, {
		VECTOR p = TYPED(load)(values + at, size);
		VECTOR g = TYPED(with_decay)(k, p, TYPED(gradient)(gradient, addend, at, size));

		TYPED(store)(values + at, p - rate * g, size);
	});
}

INLINE void TYPED(apply)(enum ps_formula formula, const struct ps_update *update, char *values, size_t state_offset,
                         const char *gradient, const char *addend, size_t bytes, bool streams)
{
	const ELEMENT *k = update->SCALARS;

	if (formula == PS_FORMULA_ROWWISE)
		TYPED(rowwise)(k, values, (ELEMENT *)(values + state_offset), gradient, addend, bytes);
	else
		EACH_VECTOR_FETCHING(at, size, bytes, streams,
		                     prefetch_columns_ahead(formula, values, state_offset, addend, at), {
			                     TYPED(step)
			                     (formula, k, values + at, state_offset,
			                      TYPED(gradient)(gradient, addend, at, size), size);
		                     });
}
