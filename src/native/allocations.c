#include "allocations.h"

void allocations_start(void) {}
void allocations_stop(void) {}
void allocations_follow_libraries(void) {}
void allocations_forget(void) {}
