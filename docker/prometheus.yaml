scrape_configs:
  - job_name: abreast
    scrape_interval: 15s
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["abreast:8000"]
