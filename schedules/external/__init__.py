"""External schedules: jobs that cron, Kubernetes or CI fires, known from their scans and check-ins."""
