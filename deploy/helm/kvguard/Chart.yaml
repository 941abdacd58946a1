apiVersion: v2
name: kvguard
description: The kvguard collector, with its alerts and dashboards
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
