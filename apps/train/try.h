#ifndef TRAIN_TRY_H
#define TRAIN_TRY_H

/* Return a call's error, if it has one. til_last_error() keeps the reason. */
#define TRY(call)                                                                                                      \
	do {                                                                                                           \
		int tried = (call);                                                                                    \
		if (tried < 0)                                                                                         \
			return tried;                                                                                  \
	} while (0)

#endif
