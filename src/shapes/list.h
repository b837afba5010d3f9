/* A list of shapes: one problem on each line, written as on the command line. */
#pragma once
#include "base/text.h"
#include "shapes/model.h"
#include "shapes/shape.h"

/* Checks a list, or makes one from a model's config.json. `list` gets each shape once, tidied, with a line feed after
 * it. The caller frees list->data, whether this succeeds or not. */
wm_status wm_read_shapes(const char *text, const wm_deployment *deployment, wm_text *list);

/* Parses one tidied line, which is cut up. */
wm_status wm_parse_shape(char *line, wm_shape *shape);
