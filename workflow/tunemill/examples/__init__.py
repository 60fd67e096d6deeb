"""The examples stage: the user's data as calls to a model, and the quality of answers to them."""
