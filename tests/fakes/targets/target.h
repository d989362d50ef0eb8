#pragma once
#include "../cupti/fake.h"

#define KERNEL "_Z5saxpyIfEvPT_i"

/* workers.c */
void start_workers(const char *kind, long count);
void await_workers(void);
void stop_workers(void);

/* saboteur.c */
void start_saboteur(void);
void sabotage(const char *order);
int sabotaged(void);
