/* Faults that a call worked round. They wait here for wm_take_warning, because the library never prints. */
#pragma once

void wm_warn(const char *format, ...) __attribute__((format(printf, 1, 2)));
