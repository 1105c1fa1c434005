# Five questions for the weather helper.
#   gateway eval policies/weather.yaml policies/questions/weather.yaml --runs 5
system: You are a weather helper. Use the tools for weather, conversions and sums. Answer briefly.

questions:
  - name: One look-up
    ask: What is the temperature in Tokyo, in Celsius?
    calls: [{tool: get_weather, returns: {city: Tokyo}}]
    answer: 18

  - name: A look-up, then a conversion
    ask: 臺北市現在華氏幾度？
    calls:
      - {tool: get_weather, returns: {city: 臺北市}}
      - {tool: convert_temperature, args: {value: 28, from_unit: celsius, to_unit: fahrenheit}}
    answer: [[82.4, 82]]  # either will do

  - name: Two look-ups
    ask: How many degrees Celsius warmer is Kaohsiung than London?
    calls:
      - {tool: get_weather, returns: {city: 高雄市}}
      - {tool: get_weather, returns: {city: London}}
    answer: 20

  - name: A sum
    ask: What is 1234 times 5678?
    calls: [calculate]
    answer: 7006652

  - name: No tool is needed
    ask: What is the capital of France?
    calls: []
    answer: Paris
