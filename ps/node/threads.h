/* How threads wait for each other. */
#ifndef PS_THREADS_H
#define PS_THREADS_H

#include <pthread.h>
#include <stdatomic.h>
#include <tillite/base.h>

#define PS_SPINS_BEFORE_YIELDING 200

/* Sleep while @word is @seen, for @timeout_ns at most. */
void ps_futex_wait(atomic_uint *word, unsigned seen, uint64_t timeout_ns);
/* Change @word and wake all who sleep on it. */
void ps_futex_signal(atomic_uint *word);
/* Spin, yield or sleep, as the count of attempts grows. */
void ps_back_off(unsigned attempt);

#endif
