"""Methods that produce quantized weights from calibration text: GPTQ, AWQ and SmoothQuant."""
