/* Finds threads that run Python code although Python did not start them. */
#ifndef SCALEPROF_DISCOVERY_H
#define SCALEPROF_DISCOVERY_H

/* GIL holder, once in each process. */
void discovery_init(void);

/* Observer, with the threads' lock. */
void discovery_scan(void);

#endif
