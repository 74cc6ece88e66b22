"""The exchange of distinct rows, in plain torch and torch.distributed.

A rank asks the owners for each distinct row of its batch once, pools or expands the rows itself,
and returns one summed gradient for each. The owner's lookup and update are passed in.

    wire        the all-to-all that carries ids, rows and gradients
    fp8         one way to compress them
    routing     which rank owns a row, and through which ranks a request reaches it
    stages      request, fetch and push, for all of a batch's rows or some of them
    pooling     from distinct rows to a batch's outputs, and back for the gradients
    exchange    the stages in the order of a plain step
    lanes       work that runs beside the step: a stream on a GPU, and a thread on a CPU
    lookahead   the stages reordered, so that most rows travel beside the dense layers
"""
