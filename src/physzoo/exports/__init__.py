"""Models, estimators and controllers as C, ONNX or CasADi."""
