/* What precedes a launch. Only a stream that is being captured can tell, and only from CUDA 12.3 on. */
#pragma once

typedef enum {
    WM_NOT_CAPTURED,
    WM_ORDINARY,   /* Starting early behind it gains nothing, and costs half a microsecond. */
    WM_ENDS_EARLY, /* It is ours, or else seems to let the next kernel start. */
} wm_predecessor;

wm_predecessor wm_driver_predecessor(void *stream);

/* After the last launch of a call that is being captured. */
void wm_driver_note_launch(void *stream);
