apiVersion: v2
name: sandboxd
description: A Linux microVM for every AI agent, behind the E2B API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
