apiVersion: 1
providers:
  - {name: kvguard, type: file, options: {path: /dashboards}}
