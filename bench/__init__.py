"""Development benchmarks. The one that users run is `packattn bench`."""
