devices:
  workstation:
    host: local
    labels: [desk]
    price: 1400
    # Other interpreters that have numpy and a runtime. A sweep compares them with `environment: [default, next]`.
    # environments: {next: /opt/ort-next/bin/python}
    # Variables for workers, which inherit few others.
    # env: {LD_LIBRARY_PATH: /opt/lib}
