/* Thin wrappers on the few built-in functions that the sampler must hear about. */
#ifndef SCALEPROF_HOOKS_H
#define SCALEPROF_HOOKS_H

/* GIL holder, once. Sets no exception: a function that cannot be wrapped is left alone. */
void hooks_install(void);

#endif
