pipeline: ../masked-customers.yaml
tables:
  - name: public.customers
    columns: id INT, name STRING, country STRING
    primary-keys: id
given:
  - table: public.customers
    insert:
      - {id: 1, name: Ada, country: IT}
      - {id: 2, name: Ada, country: US}
  - update: {country: TH}
    where: {id: 1}
  - add-column: tier INT
  - update: {country: DE, tier: 3}
    where: {id: 2}
expect:
  - table: europe.customers
    columns: id, name, country, tier
    changes:
      - insert: {id: 1, country: IT}
      - delete: {id: 1, country: IT}
      - insert: {id: 2, country: DE}
    rows:
      - {id: 2, tier: 3, name: 19f90d7dd40db5b2d1529922df795cc8a0fd6f1d95a2ce83364ac1bfa2b3b099}
  - table: europe.dead_letters
    rows: []
