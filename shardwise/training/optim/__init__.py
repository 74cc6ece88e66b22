"""When and how tables and dense layers update: options, the step, clipping and scaling."""
