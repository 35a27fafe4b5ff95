# All of this machine: a process for each core up to four, then about the square root of their number.
# Everything listens on 127.0.0.1 only. From elsewhere: ssh -L 8787:127.0.0.1:8787 THIS_MACHINE
kind: local
dashboard_address: 127.0.0.1:8787
