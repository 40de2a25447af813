"""The engine: it schedules requests on the host, and runs their batches on the device."""
