"""The option `autotune`: timing a job's steps, and switching its programs to other buckets."""
