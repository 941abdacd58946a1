"""Names the models that the tests serve, so that SGLang does not import all of its own."""
