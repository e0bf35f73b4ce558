"""From measured rows to states: the Kalman filter, the smoother and their noise covariances."""
