"""What runs inside a job under `gradparity watch`. It records some steps, and leaves the job as it is."""
