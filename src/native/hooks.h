/* Thin wrappers on the few built-in functions that the sampler must hear about. */
#ifndef SCALEPROF_HOOKS_H
#define SCALEPROF_HOOKS_H

/* GIL holder. Sets no exception: a function that cannot be wrapped is left alone. */
void hooks_install(void);

/* GIL holder, once the sampler has stopped. Puts back every built-in and type slot. */
void hooks_remove(void);

#endif
