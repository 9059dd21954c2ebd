"""One `Predictor` for each kind of model. Only those for Keras and SavedModels need TensorFlow."""
