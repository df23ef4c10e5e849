"""The statistics that each method keeps of the samples."""
